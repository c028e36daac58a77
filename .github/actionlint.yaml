self-hosted-runner:
  labels: [sm_90, gfx942, gfx950]
