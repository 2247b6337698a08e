# Every key that the pools file had.
pools:
  - name: llama
    appProtocol: http
    models: [llama-3-8b]
    endpoints:
      - 127.0.0.1:8001
      - {address: "http://127.0.0.1:8002/", name: pod-b, labels: {llm-d.ai/role: prefill}, metricsPort: 9001}
    objectives: {chat: 10, batch: "-1"}
    rewrites:
      - matches: [{model: {type: Exact, value: llama}}]
        targets: [{modelRewrite: llama-3-8b, weight: 3}]
    metrics: {path: /stats, port: 9000, tls: true, caFile: ca.pem, serverName: pods, insecureSkipVerify: false, tokenFile: token}
  - {name: grpc, appProtocol: kubernetes.io/h2c, endpoints: []}
