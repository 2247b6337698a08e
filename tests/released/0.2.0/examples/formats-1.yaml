pools:
  - name: llama
    endpoints: [gpu-1:8000]
    rewrites:
      - matches: [{model: {value: llama}}]
        targets: [{modelRewrite: llama-v1, weight: 9}, {modelRewrite: llama-v2, weight: 1}]
