# Downbeat publishes events about its own runs. This passes the bad ones on, unchanged, as CloudEvents.
# The subject of each is the schedule's name, and its data holds the reason. Put your pager's webhook in `url`.
document:
  dsl: '1.0.3'
  namespace: ops
  name: alerts
  version: '1.0.0'
  metadata:
    downbeat:
      target:
        http:
          url: http://127.0.0.1:9000/alerts
          forward: true
schedule:
  on:
    any:
      - with: { type: downbeat.run.failed }
      - with: { type: downbeat.run.missed }
      - with: { type: downbeat.schedule.paused }
# The specification requires a task. The target above takes its place.
do:
  - forwarded:
      set: { forwarded: true }
