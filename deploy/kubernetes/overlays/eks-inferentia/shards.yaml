# Two copies of the shard's container, each with its own socket.
- {op: copy, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/1}
- {op: replace, path: /spec/template/spec/initContainers/1/name, value: shard-1}
- {op: replace, path: /spec/template/spec/initContainers/1/env/0/value, value: "unix:///run/shardline/1"}
- {op: copy, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/2}
- {op: replace, path: /spec/template/spec/initContainers/2/name, value: shard-2}
- {op: replace, path: /spec/template/spec/initContainers/2/env/0/value, value: "unix:///run/shardline/2"}
- op: replace
  path: /spec/template/spec/containers/0/env/0/value
  value: unix:///run/shardline/0,unix:///run/shardline/1,unix:///run/shardline/2
