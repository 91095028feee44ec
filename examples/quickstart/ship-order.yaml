# Runs once for each order, when it has been both paid and packed, in either order.
document:
  dsl: '1.0.3'
  namespace: demo
  name: ship-order
  version: '1.0.0'
schedule:
  on:
    all:
      - with: { type: order.paid }
        correlate:
          order: { from: '${ .data.order }' }
      - with: { type: order.packed }
        correlate:
          order: { from: '${ .data.order }' }
do:
  - ship:
      set:
        shipped: '${ .[0].data.order }'
