-- Count a start that was granted, from this moment on.
--
-- KEYS[2..]  the rates' keys
-- ARGV       the owner, then for each key the start's number, the period in µs and the limit
-- Returns    1
clock()
for i = 2, #KEYS do
  local key, number, period = KEYS[i], ARGV[3 * i - 4] + 0, ARGV[3 * i - 3] + 0
  local rows, log, first, ends = {}, '', number, micros + period
  local made = {slot = number, since = 0}
  for _, row in ipairs(load(key)) do
    if row.kind == 'l' then
      log, made.slot = string.match(row.owner, '^%d*'), math.max(number, row.slot)
      made.since = row.since * 2 ^ math.min(made.slot - row.slot, BITS) % 2 ^ BITS
    elseif row.owner ~= ARGV[1] then
      rows[#rows + 1] = row
    end
  end
  if made.slot - number < BITS and not was_made(made, number) then
    made.since = made.since + 2 ^ (made.slot - number)
  end
  while log ~= '' and select(2, logged(log, 1)) <= micros do log = string.sub(log, LOGGED + 1) end
  -- Starts that end in the same 200th of a period share an item, which bounds the log. So do those
  -- that were counted out of order.
  while log ~= '' do
    local their_first, their_end = logged(log, #log - LOGGED + 1)
    if their_first < first and math.floor(their_end * 200 / period) < math.floor(ends * 200 / period)
    then break end
    first, ends = math.min(first, their_first), math.max(ends, their_end)
    log = string.sub(log, 1, -LOGGED - 1)
  end
  log = log .. string.format('%012.0f%016.0f', first, ends) .. string.match(ARGV[1], ' .*')
  rows[#rows + 1] = {kind = 'l', deadline = math.ceil(ends / 1000), slot = made.slot,
                     since = string.format('%.0f', made.since), limit = ARGV[3 * i - 2], owner = log}
  redis.call('HDEL', state, key)  -- lets the write through when out of memory
  offer(key, rows)
  save(key, rows)
end
return 1
