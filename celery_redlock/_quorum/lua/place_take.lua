-- Give a call a ticket, and with it the last place in each of its keys' sequences.
--
-- ARGV     its JSON; 1 if it is about to be published, or 0 if a worker has it; then for each sequence its key and the place's id
-- Returns  {the ticket, then for each sequence "<nonce> <ticket> <JSON>" of the place before, or ''}
clock()
local again = read(ARGV[4])  -- the same request, sent again
-- The clock is a floor under a counter that a restart or a flush has set back.
local ticket = again and again.ticket + 0
    or math.max((redis.call('HGET', state, 'ticket') or 0) + 1, micros)
if not again then redis.call('HSET', state, 'ticket', digits(ticket)) end
local results = {ticket}
for i = 3, #ARGV, 2 do
  local id = ARGV[i + 1]
  local last = redis.call('ZREVRANGEBYLEX', sequences, '(' .. member(id, ticket),
                          '[' .. string.sub(id, 1, 16), 'LIMIT', 0, 1)[1]
  local before = last and read(id_of(last))
  results[#results + 1] =
      last and table.concat({string.sub(last, 33), before.ticket, before.text}, ' ') or ''
  put(ARGV[i], id, ticket, ARGV[1], 0, ARGV[2] == '1')
  if ARGV[2] == '0' then hasten(ARGV[i], id, ticket, #ARGV > 4) end
end
return results
