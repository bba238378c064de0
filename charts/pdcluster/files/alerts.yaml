groups:
  - name: pdcluster
    rules:
      - alert: PDClusterPoolDown
        expr: |
          max by (namespace, pdcluster, role) (pdcluster_operator_ready_workers) == 0
          and max by (namespace, pdcluster, role) (pdcluster_operator_desired_workers) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pdcluster }} has no ready {{ $labels.role }} worker."
          runbook_url: docs/runbook.md#pdclusterpooldown

      - alert: PDClusterRequestsFailing
        expr: |
          sum by (namespace, pdcluster) (rate(pdcluster_requests_total{
            code=~"no_capacity|worker_lost|kv_.*|internal_error"}[5m]))
          / sum by (namespace, pdcluster) (rate(pdcluster_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pdcluster }} fails {{ $value | humanizePercentage }} of its requests."
          runbook_url: docs/runbook.md#pdclusterrequestsfailing

      - alert: PDClusterCoordinatorDown
        expr: up{job="pdcluster-coordinator"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator {{ or $labels.pod $labels.instance }} does not answer."
          runbook_url: docs/runbook.md#pdclustercoordinatordown

      - alert: PDClusterPoolSaturated
        expr: sum by (namespace, pdcluster, role) (avg_over_time(pdcluster_requests_waiting[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.pdcluster }} keep waiting for its {{ $labels.role }} pool."
          runbook_url: docs/runbook.md#pdclusterpoolsaturated

      - alert: PDClusterWorkersMissing
        expr: |
          0 < max by (namespace, pdcluster, role) (pdcluster_operator_ready_workers)
          < max by (namespace, pdcluster, role) (pdcluster_operator_desired_workers)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pdcluster }} has fewer ready {{ $labels.role }} workers than it should."
          runbook_url: docs/runbook.md#pdclusterworkersmissing

      - alert: PDClusterWorkersCrashing
        expr: |
          sum by (namespace, pdcluster, role, reason) (
            increase(pdcluster_operator_replacements_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pdcluster }} keeps replacing {{ $labels.role }} workers: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#pdclusterworkerscrashing

      - alert: PDClusterHandoffsFailing
        expr: |
          sum by (namespace, pdcluster) (rate(pdcluster_handoffs_total{outcome="failed"}[5m]))
          / sum by (namespace, pdcluster) (rate(pdcluster_handoffs_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the KV handoffs of {{ $labels.pdcluster }} fail."
          runbook_url: docs/runbook.md#pdclusterhandoffsfailing

      - alert: PDClusterBlocksQuarantined
        expr: max by (namespace, pdcluster, worker) (pdcluster_kv_blocks{state="quarantined"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has KV blocks in quarantine."
          runbook_url: docs/runbook.md#pdclusterblocksquarantined

      - alert: PDClusterTenantsFileBroken
        expr: max by (namespace, pdcluster) (pdcluster_tenants_file_broken) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The tenants file of {{ $labels.pdcluster }} is broken, so no new coordinator can start."
          runbook_url: docs/runbook.md#pdclustertenantsfilebroken

      - alert: PDClusterTenantRefused
        expr: |
          sum by (namespace, pdcluster, tenant) (rate(pdcluster_tenant_requests_total{code="overloaded"}[5m]))
          / sum by (namespace, pdcluster, tenant) (rate(pdcluster_tenant_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pdcluster }} refuses {{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }}."
          runbook_url: docs/runbook.md#pdclustertenantrefused

      - alert: PDClusterWorkerSlow
        expr: max by (namespace, pdcluster, worker) (pdcluster_worker_warnings) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} serves with slower kernels or a slower KV link than it should."
          runbook_url: docs/runbook.md#pdclusterworkerslow

      - alert: PDClusterWorkerRejoining
        expr: max by (namespace, pdcluster, worker) (increase(pdcluster_worker_rejoins_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps losing its coordinators and coming back."
          runbook_url: docs/runbook.md#pdclusterworkerrejoining

      - alert: PDClusterSpeculationWasted
        expr: |
          sum by (namespace, pdcluster) (rate(pdcluster_proposed_tokens_total{outcome="accepted"}[15m]))
          / sum by (namespace, pdcluster) (rate(pdcluster_proposed_tokens_total[15m])) < 0.2
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pdcluster }} accepts only {{ $value | humanizePercentage }} of the tokens that it proposes."
          runbook_url: docs/runbook.md#pdclusterspeculationwasted

      - alert: PDClusterTargetMissed
        expr: |
          max by (namespace, pdcluster) (pdcluster_operator_autoscaler_attainment_ratio)
          < max by (namespace, pdcluster) (pdcluster_operator_autoscaler_target_attainment_ratio)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the requests to {{ $labels.pdcluster }} meet its latency targets."
          runbook_url: docs/runbook.md#pdclustertargetmissed

      - alert: PDClusterRolesFlapping
        expr: max by (namespace, pdcluster, worker) (increase(pdcluster_role_switches_total[30m])) > 5.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps switching between the pools."
          runbook_url: docs/runbook.md#pdclusterrolesflapping

      - alert: PDClusterOperatorDown
        expr: absent(up{job="pdcluster-operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No pdcluster operator answers, so lost workers are not being replaced.
          runbook_url: docs/runbook.md#pdclusteroperatordown

      - alert: PDClusterReconcileFailing
        expr: sum(rate(pdcluster_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pdcluster operator keeps failing to reconcile.
          runbook_url: docs/runbook.md#pdclusterreconcilefailing
