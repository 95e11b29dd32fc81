{{- with .Values.monitoring.serviceMonitors }}
{{- if .enabled }}
{{- $monitors := . }}
{{- $ports := dict "operator" (dict "metrics" 9090) }}
{{- if $.Values.cores.enabled }}
{{- $_ := set $ports "agent-cores" (dict "metrics" 9090 "watchdog" 9091 "device-plugin" 9092) }}
{{- end }}
{{- if $.Values.gpus.enabled }}
{{- $_ := set $ports "agent-gpus" (dict "metrics" 9090 "watchdog" 9091) }}
{{- end }}
{{- range $component, $numbers := $ports }}
---
apiVersion: v1
kind: Service
metadata:
  name: gleaner-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gleaner.labels" (list $ $component) | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "gleaner.selector" (list $ $component) | nindent 4 }}
  ports:
    {{- range $name, $number := $numbers }}
    - {name: {{ $name }}, port: {{ $number }}, targetPort: {{ $name }}}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gleaner-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) $monitors.labels (include "gleaner.labels" (list $ $component) | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {{- include "gleaner.selector" (list $ $component) | nindent 6 }}
  endpoints:
    {{- range $name, $_ := $numbers }}
    - port: {{ $name }}
      interval: {{ $monitors.interval }}
      {{- if eq $component "operator" }}
      # Its labels namespace and node name what it reports on, and not where it runs.
      honorLabels: true
      {{- else }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
      {{- end }}
    {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gleaner-routers
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) .labels (include "gleaner.labels" (list $ "router") | fromYaml) | toJson }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: gleaner, gleaner.dev/role: router}
  # Tenants can label any Service like this, so what it may add is bounded, and none of it passes for another component's.
  sampleLimit: 2000
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      followRedirects: false
      relabelings:
        - {action: replace, targetLabel: job, replacement: gleaner-router}
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: inference_namespace}
        - {action: replace, sourceLabels: [__meta_kubernetes_service_name], targetLabel: inference}
      metricRelabelings:
        - {action: keep, sourceLabels: [__name__], regex: gleaner_(router_.+|build_info)}
{{- end }}
{{- end }}
