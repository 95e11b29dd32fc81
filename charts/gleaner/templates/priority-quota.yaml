{{- /* GKE refuses pods of these priorities in a namespace that has no quota for them. */}}
{{- if or (contains "gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1") }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gleaner-critical-pods
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent") | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
