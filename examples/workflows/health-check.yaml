# Checks two services side by side every 30 seconds, and emits an event if one is still down after two retries.
document:
  dsl: '1.0.3'
  namespace: examples
  name: health-check
  version: '1.0.0'
  metadata:
    downbeat: { overlap: skip, catchup: none }
schedule:
  every: PT30S
use:
  functions:
    probe:
      try:
        - ask:
            call: http
            with:
              method: get
              endpoint: http://127.0.0.1:9100/health/{service}
            timeout: { after: PT5S }
            output:
              as: '{service: $input.service, up: true}'
      catch:
        retry:
          delay: PT1S
          backoff: { exponential: {} }
          limit: { attempt: { count: 2 } }
        do:
          - giveUp:
              set:
                service: ${ .service }
                up: false
                status: ${ $error.status }
do:
  - probeAll:
      fork:
        branches:
          - shop: { call: probe, with: { service: shop } }
          - search: { call: probe, with: { service: search } }
      output:
        as: '{down: map(select(.up | not) | {service, status})}'
  - alert:
      if: .down != []
      emit:
        event:
          with:
            type: com.example.services.down
            data: ${ . }
      output:
        as: .data
