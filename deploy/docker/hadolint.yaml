ignored:
  - DL3008 # a distribution drops old versions, so a pinned package soon breaks the build
