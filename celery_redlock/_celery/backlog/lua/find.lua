-- Find a task. It writes nothing.
--
-- ARGV     its task id
-- Returns  {its JSON, how many are ahead of it, the key that it waits for}, or {}. One that a worker
--          has taken has -1 ahead
local id = redis.call('HGET', tasks, ARGV[1])
if not id then return {} end
local _, _, described = parse(id)
if not redis.call('ZSCORE', waiting, id) then return {described, -1, ''} end
local front, _, _, _, key = group_of(string.sub(id, 1, 16))
-- Of each other group, only its first call is sure to go before it.
local ahead = redis.call('ZLEXCOUNT', waiting, '[' .. string.sub(id, 1, 16), '(' .. id)
    + redis.call('ZLEXCOUNT', fronts, '[' .. string.sub(front, 1, 16), '(' .. front)
return {described, ahead, key}
