# Run B when A succeeds. This is A, which need not know of B.
document:
  dsl: '1.0.3'
  namespace: etl
  name: extract
  version: '1.0.0'
schedule:
  every: PT3S
do:
  - extract:
      set:
        rows: 42
