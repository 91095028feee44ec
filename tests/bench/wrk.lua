-- Arguments: a file with the body, in which each @ becomes the request's number, and its content type.
local pieces, headers, sent = {}, {}, 0

function init(arguments)
  local body = assert(io.open(arguments[1])):read("*a")
  for piece in (body .. "@"):gmatch("([^@]*)@") do
    pieces[#pieces + 1] = piece
  end
  headers["Content-Type"] = arguments[2]
end

function request()
  sent = sent + 1
  return wrk.format("POST", nil, headers, table.concat(pieces, tostring(sent)))
end

function done(summary, latency)
  local errors = summary.errors
  local accepted = summary.requests - errors.status
  print(string.format(
    '{"accepted": %d, "requestsPerSecond": %.1f, "p50Ms": %.1f, "p99Ms": %.1f, "refused": %d, "socketErrors": %d}',
    accepted, accepted / summary.duration * 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
