# Teaches Argo CD a PDCluster's health. It has not been run with Argo CD. Merge it into argocd-cm:
#
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file examples/argocd/health.yaml
data:
  resource.customizations.health.pdcluster.dev_PDCluster: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, progressing, degraded = conditions.Ready, conditions.Progressing, conditions.Degraded

    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator"}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    elseif degraded.status == "True" and degraded.reason == ready.reason then
      -- A failure is the reason of both conditions. A worker's warning must not fail a sync.
      return {status = "Degraded", message = degraded.message}
    elseif progressing.reason == "ProgressDeadlineExceeded" then
      return {status = "Degraded", message = progressing.message}
    elseif progressing.reason == "Paused" then
      return {status = "Suspended", message = progressing.message}
    end
    return {status = "Progressing", message = ready.message}
