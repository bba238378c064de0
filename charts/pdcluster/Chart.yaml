apiVersion: v2
name: pdcluster
description: Serves language models from separate prefill and decode pools.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, operator]
