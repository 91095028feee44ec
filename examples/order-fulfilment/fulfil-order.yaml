# Fulfils an order once it is paid for, its stock is reserved and its shipping is booked, in whatever order those come.
document:
  dsl: '1.0.3'
  namespace: shop
  name: fulfil-order
  version: '1.0.0'
  metadata:
    downbeat:
      events: { expire: P2D }
schedule:
  on:
    all:
      - with: { type: com.example.payment.received }
        correlate: { order: { from: .data.order } }
      - with: { type: com.example.stock.reserved }
        correlate: { order: { from: .data.order } }
      - with: { type: com.example.shipping.booked }
        correlate: { order: { from: .data.order } }
do:
  - summarise:
      # The input lists the events in the order of the filters.
      set:
        order: ${ .[0].data.order }
        amount: ${ .[0].data.amount }
        warehouse: ${ .[1].data.warehouse }
        carrier: ${ .[2].data.carrier }
  - announce:
      emit:
        event:
          with:
            type: com.example.order.fulfilled
            subject: ${ .order }
            data: ${ . }
      output:
        as: .data
