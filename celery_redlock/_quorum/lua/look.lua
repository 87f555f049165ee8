-- Read records. It writes nothing.
--
-- KEYS[2..]  lock keys
-- Returns    {the node's time in ms, {index of the key, kind, deadline, since, limit, owner,
--            slot}...}
--            for each live row
clock()
local found = {now}
for i, text in ipairs(redis.call('HMGET', state, unpack(KEYS, 2))) do
  for _, e in ipairs(parse(text)) do
    found[#found + 1] = {i - 1, e.kind, e.deadline, e.since, e.limit, e.owner, e.slot}
  end
end
return found
