# Each weekday morning, pages through the overdue invoices and sends a reminder for each that is a week late.
# After a crash it carries on at the invoice where it stopped. A reminder that was under way is sent again, with the
# same Idempotency-Key.
document:
  dsl: '1.0.3'
  namespace: examples
  name: invoice-reminders
  version: '1.0.0'
  metadata:
    downbeat: { zone: Europe/Berlin, overlap: skip }
schedule:
  cron: '0 9 * * MON-FRI'
input:
  from: '{next: 1, reminded: []}'
do:
  - fetchPage:
      call: http
      with:
        method: get
        endpoint: http://127.0.0.1:9100/invoices/overdue
        query:
          page: ${ $context.next }
      export:
        as: '$context + {next}'
  - remindEach:
      for:
        each: invoice
        in: .items | map(select(.daysLate >= 7))
      do:
        - remind:
            call: http
            with:
              method: post
              endpoint: http://127.0.0.1:9100/messages
              body:
                to: ${ $invoice.email }
                text: ${ "Invoice \($invoice.id) is \($invoice.daysLate) days late." }
            export:
              as: $context | .reminded += [$invoice.id]
  - morePages:
      switch:
        - more: { when: $context.next != null, then: fetchPage }
output:
  as: '$context | {reminded}'
