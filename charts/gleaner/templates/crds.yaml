{{- /* Helm never upgrades what is in a chart's crds/ folder, so they are templates. */}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "files/crds/*.json" }}
{{- $definition := $.Files.Get $path | fromJson }}
{{- $_ := set $definition.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
