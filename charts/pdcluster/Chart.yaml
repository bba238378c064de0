apiVersion: v2
name: pdcluster
description: Serves language models from separate prefill and decode pools.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, operator]
