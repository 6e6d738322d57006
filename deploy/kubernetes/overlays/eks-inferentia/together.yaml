# A pod is out of service while any of its containers is down, a sidecar included. So several shards
# share the router's container, where `serve` restarts one while the others keep serving.
- {op: replace, path: /spec/template/spec/containers/0/name, value: server}
- {op: replace, path: /spec/template/spec/containers/0/args, value: [serve, --port=3000]}
- {op: remove, path: /spec/template/spec/containers/0/env/0} # the sidecar's socket
- {op: copy, from: /spec/template/spec/initContainers/0/env/1, path: /spec/template/spec/containers/0/env/0}
- {op: remove, path: /spec/template/spec/containers/0/volumeMounts/0}
- {op: remove, path: /spec/template/spec/volumes/0}
- {op: remove, path: /spec/template/spec/initContainers}
