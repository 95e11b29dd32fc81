{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
{{- $dashboards := . }}
{{- range $path, $_ := $.Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gleaner-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $dashboards.namespace | default $.Release.Namespace }}
  labels: {{ merge (dict) $dashboards.labels (include "gleaner.labels" (list $ "dashboards") | fromYaml) | toJson }}
  {{- include "gleaner.fields" (pick $dashboards "annotations") | nindent 2 }}
data:
  gleaner-{{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
{{- end }}
