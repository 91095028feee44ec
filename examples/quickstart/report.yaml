# It has no schedule of its own: report-schedule.json starts it.
document:
  dsl: '1.0.3'
  namespace: demo
  name: report
  version: '1.0.0'
do:
  - addUp:
      set:
        total: '${ .sales // [] | add // 0 }'
