# Every option that is off by default.
image:
  registry: registry.example
  repository: gleaner
  pullSecrets: [{name: first}, {name: second}]
kubeletRoot: /data/kubelet
monitoring:
  serviceMonitors: {enabled: true, labels: {release: monitoring}}
  alerts: {enabled: true, labels: {release: monitoring}, runbookUrl: "https://wiki.example/gleaner"}
  dashboards: {enabled: true, annotations: {grafana_folder: Gleaner}}
networkPolicies: {enabled: true, namespaces: [default]}
