# This is B. It starts each time a run of etl.extract succeeds, and the event carries that run's output.
document:
  dsl: '1.0.3'
  namespace: etl
  name: load
  version: '1.0.0'
schedule:
  on:
    one:
      with:
        type: downbeat.run.succeeded
        subject: etl.extract
do:
  - load:
      set:
        loaded: '${ .[0].data.output.rows }'
        extractedBy: '${ .[0].data.runId }'
