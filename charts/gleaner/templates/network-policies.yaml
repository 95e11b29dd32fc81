{{- with .Values.networkPolicies }}
{{- if .enabled }}
{{- $settings := . }}
{{- $ownNamespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" $.Release.Namespace) }}
{{- $ours := dict "namespaceSelector" $ownNamespace "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "gleaner")) }}
{{- /* A policy sees the port of the DNS pod, which on OpenShift is 5353. */}}
{{- $ports := list }}
{{- range list 53 5353 }}
{{- $ports = concat $ports (list (dict "protocol" "UDP" "port" .) (dict "protocol" "TCP" "port" .)) }}
{{- end }}
{{- range .egressPorts }}
{{- $ports = append $ports (dict "protocol" "TCP" "port" (int .)) }}
{{- end }}
{{- /* Where pods get their cloud identity. Only on GKE is 169.254.169.254 the pod's own; elsewhere it has the node's credentials. */}}
{{- $identities := dict "169.254.170.23/32" (list 80) "fd00:ec2::23/128" (list 80) }}
{{- if contains "-gke" $.Capabilities.KubeVersion.Version }}
{{- $identities = dict "169.254.169.252/32" (list 987 988) "169.254.169.254/32" (list 80 8080) }}
{{- end }}
{{- $toStores := list (dict "ports" $ports) }}
{{- range $cidr, $numbers := $identities }}
{{- range $numbers }}
{{- $toStores = append $toStores (dict "to" (list (dict "ipBlock" (dict "cidr" $cidr))) "ports" (list (dict "protocol" "TCP" "port" .))) }}
{{- end }}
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
  podSelector: {matchExpressions: [{key: gleaner.dev/role, operator: In, values: [surplus, reserved, gpu, resolver, reader]}]}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {gleaner.dev/role: router}}}]
  egress: {{ toJson $toStores }}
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
  egress: {{ toJson $toStores }}
{{- end }}
{{- end }}
{{- end }}
