# shellcheck shell=bash
# etcd, the API server, the controller manager, the scheduler and DNS, as plain processes.

# add_user FILE-NAME USER GROUP
add_user() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,$2,$2,$3" >>"$STATE/tokens.csv"
    cat >"$STATE/$1.kubeconfig" <<KUBECONFIG
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
users: [{name: lab, user: {token: "$token"}}]
clusters:
  - name: lab
    cluster:
      server: https://$HOST_IP:6443
      certificate-authority-data: $(base64 --wrap 0 "$STATE/ca.crt")
KUBECONFIG
}

create_credentials() {
    local key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365)
    {
        openssl req -x509 "${key[@]}" -subj /CN=lab-ca -keyout "$STATE/ca.key" -out "$STATE/ca.crt"
        openssl req -x509 "${key[@]}" -subj /CN=kube-apiserver -CA "$STATE/ca.crt" -CAkey "$STATE/ca.key" \
            -addext basicConstraints=CA:FALSE \
            -addext "subjectAltName=IP:$HOST_IP,IP:10.96.0.1,DNS:kubernetes.default.svc" \
            -keyout "$STATE/api.key" -out "$STATE/api.crt"
        openssl genrsa -out "$STATE/service-accounts.key" 2048
    } 2>"$STATE/logs/openssl.log"
    add_user admin admin system:masters
    add_user kubelet system:node:lab-node system:nodes
    add_user kube-proxy system:kube-proxy system:authenticated
}

start_api_server() {
    daemon kube-apiserver kube-apiserver \
        --etcd-servers http://127.0.0.1:2379 \
        --advertise-address "$HOST_IP" --bind-address "$HOST_IP" \
        --tls-cert-file "$STATE/api.crt" --tls-private-key-file "$STATE/api.key" \
        --token-auth-file "$STATE/tokens.csv" --authorization-mode Node,RBAC \
        --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$STATE/service-accounts.key" \
        --service-account-signing-key-file "$STATE/service-accounts.key" \
        --service-cluster-ip-range "$SERVICE_CIDR" \
        --kubelet-preferred-address-types InternalIP --allow-privileged
    wait_for "the API server" 180 in_lab kubectl get --raw /readyz
}

stop_api_server() { kill -KILL "$(<"$STATE/kube-apiserver.pid")"; }

start_control_plane() {
    say "Starting the control plane of Kubernetes $KUBERNETES_VERSION"
    create_credentials
    daemon etcd etcd --data-dir "$STATE/etcd" --unsafe-no-fsync
    start_api_server

    # At their default rates, the controllers would take a quarter of an hour over a thousand nodes.
    local shared=(--kubeconfig "$STATE/admin.kubeconfig" --leader-elect=false --secure-port 0 --kube-api-qps 500)
    # Nodes that stand for the rest of a fleet have no kubelet to keep them Ready.
    daemon kube-controller-manager kube-controller-manager "${shared[@]}" \
        --root-ca-file "$STATE/ca.crt" --use-service-account-credentials \
        --service-account-private-key-file "$STATE/service-accounts.key" \
        --node-monitor-grace-period 720h --node-startup-grace-period 720h
    daemon kube-scheduler kube-scheduler "${shared[@]}"

    cat >"$STATE/Corefile" <<COREFILE
cluster.local {
    bind $HOST_IP
    kubernetes {
        kubeconfig $STATE/admin.kubeconfig lab
    }
}
COREFILE
    daemon coredns coredns -conf "$STATE/Corefile"
}
