# Every key that the pools file gained.
pools:
  - name: llama
    models: [llama-3-8b]
    endpoints:
      - 127.0.0.1:8001
      - {address: "127.0.0.1:8002", cordoned: true}
    routing:
      policy: weighted
      scorers: {queue: 1, session: 2}
      selector: {matchLabels: {tier: a}}
      saturation: {queueDepth: 3}
      flowControl: {timeoutMs: 500, sessions: {maxWaitMs: 9000, idleMs: 1000}}
      minPrefillTokens: 64
      alwaysSplit: true
      prefillTokensPerSecond: 9000
      offloadTokens: 100000
  - name: remote
    endpoints: ["https://localhost:8443"]
    tls: {serverName: pods, insecureSkipVerify: true}
