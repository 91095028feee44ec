# Starts a slow export when an event asks for one, polls until it is ready, and sends the link.
# Between polls the run is only a stored row.
document:
  dsl: '1.0.3'
  namespace: examples
  name: export-on-request
  version: '1.0.0'
schedule:
  on:
    one:
      with: { type: com.example.export.requested }
input:
  from: .[0].data
timeout: { after: PT10M }
do:
  - start:
      input:
        schema:
          document: { type: object, required: [email], properties: { email: { type: string } } }
      call: http
      with: { method: post, endpoint: 'http://127.0.0.1:9100/exports' }
  - pause:
      wait: PT2S
  - poll:
      call: http
      with: { method: get, endpoint: 'http://127.0.0.1:9100/exports/{id}' }
  - decide:
      switch:
        - working: { when: .state == "working", then: pause }
        - ready: { when: .state == "ready", then: sendLink }
  - fail:
      raise:
        error:
          type: https://example.com/errors/export-failed
          status: 502
          detail: ${ "export \(.id) is \(.state)" }
  - sendLink:
      call: http
      with:
        method: post
        endpoint: http://127.0.0.1:9100/messages
        body:
          to: ${ $context.email }
          text: ${ "Your export is at \(.link)" }
      output:
        as: '$input | {link}'
