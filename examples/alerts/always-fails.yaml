# Something to be alerted about: it fails twice, and then pauses itself.
document:
  dsl: '1.0.3'
  namespace: demo
  name: always-fails
  version: '1.0.0'
  metadata:
    downbeat:
      pauseAfterFailures: 2
schedule:
  every: PT1S
do:
  - fail:
      raise:
        error:
          type: https://example.com/errors/disk-full
          status: 507
          title: The disk is full
