{{/* A cluster has one Gleaner, so names do not vary with the release. */}}

{{- define "gleaner.image" -}}
{{- $image := .Values.image -}}
{{ with $image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ $image.repository }}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end }}
{{- end }}

{{/* Takes (list $ "component"). */}}
{{- define "gleaner.selector" -}}
app.kubernetes.io/name: gleaner
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes (list $ "component"). */}}
{{- define "gleaner.labels" -}}
{{- $root := index . 0 -}}
{{ include "gleaner.selector" . }}
app.kubernetes.io/instance: {{ $root.Release.Name }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* Takes (list $ "component"). Istio's sidecar would refuse the operator's polls, and keep the hook from finishing. */}}
{{- define "gleaner.podLabels" -}}
{{ include "gleaner.labels" . }}
sidecar.istio.io/inject: "false"
{{- end }}

{{/* Takes (list $ labels). A node must have one of the labels, if there are any. An empty value stands for any value. */}}
{{- define "gleaner.affinity" -}}
{{- $architecture := dict "key" "kubernetes.io/arch" "operator" "In" "values" (first .).Values.image.architectures -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range $key, $value := last . }}
        {{- $rule := ternary (dict "operator" "Exists") (dict "operator" "In" "values" (list $value)) (empty $value) }}
        - matchExpressions: {{ list $architecture (set $rule "key" $key) | toJson }}
        {{- else }}
        - matchExpressions: {{ list $architecture | toJson }}
        {{- end }}
{{- end }}

{{/* Takes a map. An empty list or map is left out: the API server drops it, and GitOps tools would see a difference. */}}
{{- define "gleaner.fields" -}}
{{- range $name, $value := . }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* The image and the start of the env list, to which a container may add. */}}
{{- define "gleaner.container" -}}
image: {{ include "gleaner.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - {name: RUST_LOG, value: {{ .Values.log.level | quote }}}
  - {name: GLEANER_LOG_FORMAT, value: {{ .Values.log.format }}}
{{- end }}

{{/* Takes (list "port name" number). */}}
{{- define "gleaner.endpoints" -}}
ports:
  - {name: {{ index . 0 }}, containerPort: {{ index . 1 }}}
readinessProbe:
  httpGet: {path: /readyz, port: {{ index . 0 }}}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: {{ index . 0 }}}
  periodSeconds: 30
  timeoutSeconds: 10
{{- end }}

{{- define "gleaner.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The pod of the operator and of its uninstall hook, up to the container's own fields. */}}
{{- define "gleaner.operatorPod" -}}
serviceAccountName: gleaner-operator
enableServiceLinks: false
{{ include "gleaner.affinity" (list . dict) }}
    {{- with .Values.gpus.nodeLabels }}
    {{- /* It would keep a GPU node that has no taint from being removed or powered off. */}}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            {{- range $label, $_ := . }}
            - {key: {{ $label | quote }}, operator: DoesNotExist}
            {{- end }}
    {{- end }}
{{- include "gleaner.fields" (pick .Values.operator "nodeSelector" "tolerations" "priorityClassName") }}
{{- include "gleaner.fields" (dict "imagePullSecrets" .Values.image.pullSecrets) }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
containers:
  - name: operator
    {{- include "gleaner.container" . | nindent 4 }}
      - {name: GLEANER_IMAGE, value: {{ include "gleaner.image" . | quote }}}
      - {name: GLEANER_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
      - {name: GLEANER_IMAGE_ARCHITECTURES, value: {{ join "," .Values.image.architectures | quote }}}
      - {name: GLEANER_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - {name: GLEANER_ROUTER_REPLICAS, value: {{ .Values.router.replicas | quote }}}
      {{- with .Values.image.pullSecrets }}
      - {name: GLEANER_IMAGE_PULL_SECRETS, value: "{{ range $index, $secret := . }}{{ if $index }},{{ end }}{{ $secret.name }}{{ end }}"}
      {{- end }}
      {{- with .Values.huggingFaceEndpoint }}
      - {name: HF_ENDPOINT, value: {{ . | quote }}}
      {{- end }}
    resources: {{ toJson .Values.operator.resources }}
    {{- include "gleaner.unprivileged" . | nindent 4 }}
{{- end }}

{{- define "gleaner.agentPod" -}}
serviceAccountName: gleaner-agent
enableServiceLinks: false
{{- include "gleaner.fields" (pick .Values.agents "tolerations" "priorityClassName") }}
{{- include "gleaner.fields" (dict "imagePullSecrets" .Values.image.pullSecrets) }}
{{- end }}

{{- define "gleaner.agentContainer" -}}
resources: {{ toJson .Values.agents.resources }}
{{ include "gleaner.container" . }}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
{{- end }}
