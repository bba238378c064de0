# For `promtool test rules`. Each alert has a cluster "sick" that must fire it, a cluster "well"
# that comes close and must not, and a moment that is too early.
rule_files: [../../charts/pdcluster/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'pdcluster_operator_desired_workers{pdcluster="sick",role="decode"}', values: 2x40}
      - {series: 'pdcluster_operator_ready_workers{pdcluster="sick",role="decode"}', values: 0x40}
      - {series: 'pdcluster_operator_desired_workers{pdcluster="sick",role="prefill"}', values: 2x40}
      - {series: 'pdcluster_operator_ready_workers{pdcluster="sick",role="prefill"}', values: 1x40}
      - {series: 'pdcluster_operator_desired_workers{pdcluster="well",role="decode"}', values: 0x40}
      - {series: 'pdcluster_operator_ready_workers{pdcluster="well",role="decode"}', values: 0x40}
      - {series: 'pdcluster_operator_desired_workers{pdcluster="well",role="prefill"}', values: 2x40}
      - {series: 'pdcluster_operator_ready_workers{pdcluster="well",role="prefill"}', values: 2x40}
    alert_rule_test:
      - {alertname: PDClusterPoolDown, eval_time: 4m}
      - alertname: PDClusterPoolDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, pdcluster: sick, role: decode}
            exp_annotations:
              summary: sick has no ready decode worker.
              runbook_url: docs/runbook.md#pdclusterpooldown
      - {alertname: PDClusterWorkersMissing, eval_time: 29m}
      - alertname: PDClusterWorkersMissing
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, role: prefill}
            exp_annotations:
              summary: sick has fewer ready prefill workers than it should.
              runbook_url: docs/runbook.md#pdclusterworkersmissing

  - interval: 1m
    input_series:
      - {series: 'pdcluster_requests_total{pdcluster="sick",code="ok"}', values: 0+90x20}
      - {series: 'pdcluster_requests_total{pdcluster="sick",code="worker_lost"}', values: 0+5x20}
      - {series: 'pdcluster_requests_total{pdcluster="sick",code="kv_transfer_timeout"}', values: 0+5x20}
      - {series: 'pdcluster_requests_total{pdcluster="well",code="ok"}', values: 0+50x20}
      - {series: 'pdcluster_requests_total{pdcluster="well",code="invalid_request"}', values: 0+46x20}
      - {series: 'pdcluster_requests_total{pdcluster="well",code="worker_lost"}', values: 0+4x20}
    alert_rule_test:
      - {alertname: PDClusterRequestsFailing, eval_time: 4m}
      - alertname: PDClusterRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, pdcluster: sick}
            exp_annotations:
              summary: sick fails 10% of its requests.
              runbook_url: docs/runbook.md#pdclusterrequestsfailing

  - interval: 1m
    input_series:
      - {series: 'up{job="pdcluster-coordinator",pod="sick-0"}', values: 0x20}
      - {series: 'up{job="pdcluster-coordinator",pod="well-0"}', values: 0 0 0 1x17}
      - {series: 'up{job="pdcluster-operator",pod="leader"}', values: 1x10 0x10}
      - {series: 'up{job="pdcluster-operator",pod="standby"}', values: 0x20}
    alert_rule_test:
      - {alertname: PDClusterCoordinatorDown, eval_time: 4m}
      - alertname: PDClusterCoordinatorDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: pdcluster-coordinator, pod: sick-0}
            exp_annotations:
              summary: The coordinator sick-0 does not answer.
              runbook_url: docs/runbook.md#pdclustercoordinatordown
      - {alertname: PDClusterOperatorDown, eval_time: 14m}
      - alertname: PDClusterOperatorDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No pdcluster operator answers, so lost workers are not being replaced.
              runbook_url: docs/runbook.md#pdclusteroperatordown

  - interval: 1m
    input_series:
      - {series: 'pdcluster_requests_waiting{pdcluster="sick",role="prefill",pod="a"}', values: 1x20}
      - {series: 'pdcluster_requests_waiting{pdcluster="sick",role="prefill",pod="b"}', values: 1x20}
      - {series: 'pdcluster_requests_waiting{pdcluster="well",role="prefill",pod="a"}', values: 0 90 0x18}
    alert_rule_test:
      - {alertname: PDClusterPoolSaturated, eval_time: 9m}
      - alertname: PDClusterPoolSaturated
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, role: prefill}
            exp_annotations:
              summary: Requests to sick keep waiting for its prefill pool.
              runbook_url: docs/runbook.md#pdclusterpoolsaturated

  - interval: 1m
    input_series:
      - series: 'pdcluster_operator_replacements_total{pdcluster="sick",role="decode",reason="RankLost"}'
        values: 1x10 2x5 3x5 4x10
      - series: 'pdcluster_operator_replacements_total{pdcluster="well",role="decode",reason="RankLost"}'
        values: 7x15 8x15
    alert_rule_test:
      - {alertname: PDClusterWorkersCrashing, eval_time: 20m}
      - alertname: PDClusterWorkersCrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, role: decode, reason: RankLost}
            exp_annotations:
              summary: "sick keeps replacing decode workers: RankLost."
              runbook_url: docs/runbook.md#pdclusterworkerscrashing

  - interval: 1m
    input_series:
      - {series: 'pdcluster_handoffs_total{pdcluster="sick",outcome="committed"}', values: 0+98x20}
      - {series: 'pdcluster_handoffs_total{pdcluster="sick",outcome="failed"}', values: 0+2x20}
      - {series: 'pdcluster_handoffs_total{pdcluster="well",outcome="aborted"}', values: 0+200x20}
      - {series: 'pdcluster_handoffs_total{pdcluster="well",outcome="failed"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: PDClusterHandoffsFailing, eval_time: 9m}
      - alertname: PDClusterHandoffsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick}
            exp_annotations:
              summary: 2% of the KV handoffs of sick fail.
              runbook_url: docs/runbook.md#pdclusterhandoffsfailing

  - interval: 1m
    input_series:
      - {series: 'pdcluster_kv_blocks{pdcluster="sick",worker="d0",state="quarantined",pod="a"}', values: 4x10}
      - {series: 'pdcluster_kv_blocks{pdcluster="sick",worker="d0",state="quarantined",pod="b"}', values: 4x10}
      - {series: 'pdcluster_kv_blocks{pdcluster="well",worker="d0",state="quarantined"}', values: 4 4 0x8}
      - {series: 'pdcluster_kv_blocks{pdcluster="well",worker="d0",state="held"}', values: 40x10}
    alert_rule_test:
      - {alertname: PDClusterBlocksQuarantined, eval_time: 4m}
      - alertname: PDClusterBlocksQuarantined
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, worker: d0}
            exp_annotations:
              summary: d0 has KV blocks in quarantine.
              runbook_url: docs/runbook.md#pdclusterblocksquarantined

  - interval: 1m
    input_series:
      - {series: 'pdcluster_tenants_file_broken{pdcluster="sick"}', values: 1x10}
      - {series: 'pdcluster_tenants_file_broken{pdcluster="well"}', values: 1 1 0x8}
    alert_rule_test:
      - {alertname: PDClusterTenantsFileBroken, eval_time: 4m}
      - alertname: PDClusterTenantsFileBroken
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick}
            exp_annotations:
              summary: The tenants file of sick is broken, so no new coordinator can start.
              runbook_url: docs/runbook.md#pdclustertenantsfilebroken

  - interval: 1m
    input_series:
      - {series: pdcluster_operator_reconcile_errors_total, values: 0 3x20 3+1x20}
    alert_rule_test:
      - {alertname: PDClusterReconcileFailing, eval_time: 18m}
      - alertname: PDClusterReconcileFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The pdcluster operator keeps failing to reconcile.
              runbook_url: docs/runbook.md#pdclusterreconcilefailing

  - interval: 1m
    input_series:
      - {series: 'pdcluster_tenant_requests_total{pdcluster="sick",tenant="batch",code="ok"}', values: 0+75x30}
      - {series: 'pdcluster_tenant_requests_total{pdcluster="sick",tenant="batch",code="overloaded"}', values: 0+25x30}
      - {series: 'pdcluster_tenant_requests_total{pdcluster="well",tenant="batch",code="ok"}', values: 0+95x30}
      - {series: 'pdcluster_tenant_requests_total{pdcluster="well",tenant="batch",code="overloaded"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: PDClusterTenantRefused, eval_time: 14m}
      - alertname: PDClusterTenantRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, tenant: batch}
            exp_annotations:
              summary: sick refuses 25% of the requests of batch.
              runbook_url: docs/runbook.md#pdclustertenantrefused

  - interval: 1m
    input_series:
      - {series: 'pdcluster_worker_warnings{pdcluster="sick",worker="d0"}', values: 1x20}
      - {series: 'pdcluster_worker_warnings{pdcluster="well",worker="d0"}', values: 1x5 0x15}
    alert_rule_test:
      - {alertname: PDClusterWorkerSlow, eval_time: 14m}
      - alertname: PDClusterWorkerSlow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, worker: d0}
            exp_annotations:
              summary: d0 serves with slower kernels or a slower KV link than it should.
              runbook_url: docs/runbook.md#pdclusterworkerslow

  - interval: 1m
    input_series:
      - {series: 'pdcluster_worker_rejoins_total{pdcluster="sick",worker="d0"}', values: 0x30 1 2 3x5}
      - {series: 'pdcluster_worker_rejoins_total{pdcluster="well",worker="d0"}', values: 0x30 1x7}
    alert_rule_test:
      - {alertname: PDClusterWorkerRejoining, eval_time: 31m}
      - alertname: PDClusterWorkerRejoining
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, worker: d0}
            exp_annotations:
              summary: d0 keeps losing its coordinators and coming back.
              runbook_url: docs/runbook.md#pdclusterworkerrejoining

  - interval: 1m
    input_series:
      - {series: 'pdcluster_proposed_tokens_total{pdcluster="sick",outcome="accepted"}', values: 0+10x70}
      - {series: 'pdcluster_proposed_tokens_total{pdcluster="sick",outcome="rejected"}', values: 0+90x70}
      - {series: 'pdcluster_proposed_tokens_total{pdcluster="well",outcome="accepted"}', values: 0+25x70}
      - {series: 'pdcluster_proposed_tokens_total{pdcluster="well",outcome="rejected"}', values: 0+75x70}
    alert_rule_test:
      - {alertname: PDClusterSpeculationWasted, eval_time: 59m}
      - alertname: PDClusterSpeculationWasted
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, pdcluster: sick}
            exp_annotations:
              summary: sick accepts only 10% of the tokens that it proposes.
              runbook_url: docs/runbook.md#pdclusterspeculationwasted

  - interval: 1m
    input_series:
      - {series: 'pdcluster_operator_autoscaler_attainment_ratio{pdcluster="sick"}', values: 0.8x20}
      - {series: 'pdcluster_operator_autoscaler_target_attainment_ratio{pdcluster="sick"}', values: 0.95x20}
      - {series: 'pdcluster_operator_autoscaler_attainment_ratio{pdcluster="well"}', values: 0.96x20}
      - {series: 'pdcluster_operator_autoscaler_target_attainment_ratio{pdcluster="well"}', values: 0.95x20}
    alert_rule_test:
      - {alertname: PDClusterTargetMissed, eval_time: 14m}
      - alertname: PDClusterTargetMissed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick}
            exp_annotations:
              summary: Only 80% of the requests to sick meet its latency targets.
              runbook_url: docs/runbook.md#pdclustertargetmissed

  - interval: 1m
    input_series:
      - {series: 'pdcluster_role_switches_total{pdcluster="sick",worker="d0"}', values: 0x30 1+1x8}
      - {series: 'pdcluster_role_switches_total{pdcluster="well",worker="d0"}', values: 0x30 1 2 3x6}
    alert_rule_test:
      - {alertname: PDClusterRolesFlapping, eval_time: 33m}
      - alertname: PDClusterRolesFlapping
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning, pdcluster: sick, worker: d0}
            exp_annotations:
              summary: d0 keeps switching between the pools.
              runbook_url: docs/runbook.md#pdclusterrolesflapping
