pools:
  - name: llama
    appProtocol: http                 # or kubernetes.io/h2c
    models: [llama-3-8b]              # with several pools: the models whose requests come here
    endpoints:
      - 127.0.0.1:8001
      - {address: "gpu-2:8000", name: pod-b, labels: {llm-d.ai/engine-type: sglang}}
