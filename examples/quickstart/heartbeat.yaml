# A Serverless Workflow document. Downbeat runs its tasks itself.
document:
  dsl: '1.0.3'
  namespace: demo
  name: heartbeat
  version: '1.0.0'
schedule:
  every:
    seconds: 2
do:
  - beat:
      set:
        alive: true
