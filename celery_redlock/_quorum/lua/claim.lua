-- Claim a call, unless an equal one is queued or running.
--
-- KEYS[2]  the claim: "<kind> <due> <nonce> <task id>", where kind is
--          p  its publish is not confirmed     q  it is in the broker
--          e  it is in the broker, and may expire there
--          d  it replaced itself with another task, which will not end the claim
--          A call that is due at once has a 0 as its due, followed by the time of the claim
-- KEYS[3]  the lock key that a run of this call holds
-- ARGV     nonce, task id, due in ms since 1970 or 0, ms until an unconfirmed claim lapses,
--          the id of the task that sends this call or '-', a claim's nonce to overrule or '',
--          the ttl in ms
-- Returns  the node's time in µs                  claimed
--          "<kind> <nonce> <task id>", "h <owner>"  another call has the claim, or is running
local nonce, task_id, due, sender = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[5]
local time = clock()

if rival and tonumber(their_due) <= math.max(due, now) then return rival end
for _, row in ipairs(load(KEYS[3])) do
  if row.kind == 'h' and not string.find(row.owner, '"' .. sender .. '"]', 1, true)
      and not is_inherited(row, birth(), ARGV[7]) then
    return 'h ' .. row.owner
  end
end
local dated = due > now and ARGV[3] or string.format('0%d', now)
redis.call('SET', KEYS[2], table.concat({'p', dated, nonce, task_id}, ' '), 'PX', ARGV[4])
return time[1] * 1000000 + time[2]
