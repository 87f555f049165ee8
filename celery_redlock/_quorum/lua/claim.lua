-- Claim a call, unless an equal one is queued or running.
--
-- KEYS[3]  the claim: "<kind> <due><made> <nonce> <task id>", where kind is
--          p  its publish is not confirmed     q  it is in the broker
--          e  it is in the broker, and may expire there
--          d  it replaced itself with another task, which will not end the claim
--          `due` is ms since 1970, or 0 for at once. `made` is the node's time in 13 digits of ms,
--          which a claim may lack
-- KEYS[4]  the lock key that a run of this call holds
-- ARGV     nonce, task id, due, ms until an unconfirmed claim lapses, the id of the task that
--          sends this call or '-', a claim's nonce to overrule or '', the ttl in ms
-- Returns  the node's time in µs                     claimed
--          {"<kind> <nonce> <task id>", ms to live}  another call has the claim
--          {"h <owner>", 0}                          another call is running
local nonce, task_id, due, sender = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[5]
local time = clock()
local marker = redis.call('HMGET', state, 'born', 'purged')
local born = tonumber(marker[1] or 0)

local kind, times, their_nonce, their_id =
    string.match(redis.call('GET', KEYS[3]) or '', '^(.) (%d+) (%S+) (.*)$')
if kind and their_id ~= task_id and their_id ~= sender and their_nonce ~= ARGV[6] then
  local their_due, made = tonumber(times), nil
  if #times > 13 then
    their_due, made = tonumber(string.sub(times, 1, -14)), tonumber(string.sub(times, -13))
  end
  -- A snapshot may have brought back a claim that has ended since, and a purge leaves claims.
  local void = (made and made < born) or (marker[2] and (made or 0) <= marker[2] + 0)
  if not void and their_due <= math.max(due, now) and not is_revoked(their_id) then
    local left = redis.pcall('PTTL', KEYS[3])
    return {kind .. ' ' .. their_nonce .. ' ' .. their_id, type(left) == 'number' and left or 0}
  end
end
for _, row in ipairs(load(KEYS[4])) do
  if row.kind == 'h' and not is_inherited(row, born, ARGV[7]) then
    local runner = string.match(row.owner, '^.*, "(.*)"%]$') or ''
    if string.find(runner, '\\', 1, true) then runner = cjson.decode('"' .. runner .. '"') end
    if runner ~= sender and not is_revoked(runner) then return {'h ' .. row.owner, 0} end
  end
end
local dated = string.format('%s%013d', due > now and ARGV[3] or '0', now)
redis.call('SET', KEYS[3], table.concat({'p', dated, nonce, task_id}, ' '), 'PX', ARGV[4])
return time[1] * 1000000 + time[2]
