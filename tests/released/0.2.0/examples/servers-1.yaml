engines:
  - name: mine
    waiting: ["requests{state=queued}"]
    running: ["requests{state=running}"]
    capacityTokens: ["cache_info@tokens"]
