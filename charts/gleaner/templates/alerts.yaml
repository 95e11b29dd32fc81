{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gleaner
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) .labels (include "gleaner.labels" (list $ "alerts") | fromYaml) | toJson }}
{{- $rules := $.Files.Get "files/alerts.yaml" | fromYaml }}
{{- $runbook := .runbookUrl }}
{{- range (first $rules.groups).rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $runbook (lower .alert)) }}
{{- end }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
