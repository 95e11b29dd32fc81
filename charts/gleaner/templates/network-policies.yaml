{{- with .Values.networkPolicies }}
{{- if .enabled }}
{{- $settings := . }}
{{- $ownNamespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" $.Release.Namespace) }}
{{- $ours := dict "namespaceSelector" $ownNamespace "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "gleaner")) }}
{{- $ports := list (dict "protocol" "UDP" "port" 53) (dict "protocol" "TCP" "port" 53) }}
{{- range .egressPorts }}
{{- $ports = append $ports (dict "protocol" "TCP" "port" (int .)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gleaner
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gleaner.labels" (list $ "network") | nindent 4 }}
spec:
  podSelector: {{ toJson $ours.podSelector }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ append .prometheus $ours | toJson }}
      ports: [{protocol: TCP, port: 9090, endPort: 9092}]
  egress:
    # Users choose the ports of their trainers' and servers' metrics.
    - to: [{namespaceSelector: {}}]
    - ports: {{ toJson $ports }}
{{- range $namespace := .namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gleaner-scrapes
  namespace: {{ $namespace | quote }}
  labels: {{- include "gleaner.labels" (list $ "network") | nindent 4 }}
spec:
  # Adopted trainers and servers have no label of ours.
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $ours }}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gleaner-routers
  namespace: {{ $namespace | quote }}
  labels: {{- include "gleaner.labels" (list $ "network") | nindent 4 }}
spec:
  podSelector: {matchLabels: {gleaner.dev/role: router}}
  policyTypes: [Ingress, Egress]
  ingress:
    - {from: {{ toJson $settings.clients }}, ports: [{protocol: TCP, port: http}]}
    - {from: {{ toJson $settings.prometheus }}, ports: [{protocol: TCP, port: metrics}]}
  egress:
    - to: [{podSelector: {matchExpressions: [{key: gleaner.dev/role, operator: In, values: [surplus, reserved, gpu]}]}}]
    - ports: {{ toJson $ports }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gleaner-replicas
  namespace: {{ $namespace | quote }}
  labels: {{- include "gleaner.labels" (list $ "network") | nindent 4 }}
spec:
  podSelector: {matchExpressions: [{key: gleaner.dev/role, operator: In, values: [surplus, reserved, gpu]}]}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {gleaner.dev/role: router}}}]
  egress:
    - ports: {{ toJson $ports }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gleaner-workers
  namespace: {{ $namespace | quote }}
  labels: {{- include "gleaner.labels" (list $ "network") | nindent 4 }}
spec:
  podSelector: {matchExpressions: [{key: gleaner.dev/offline-inference, operator: Exists}]}
  policyTypes: [Egress]
  egress:
    - ports: {{ toJson $ports }}
{{- end }}
{{- end }}
{{- end }}
