-- Find a task that rests. It writes nothing.
--
-- ARGV     its task id
-- Returns  {its JSON, how many are ahead of it}, or {}
local id = redis.call('HGET', tasks, ARGV[1])
if not (id and redis.call('ZSCORE', waiting, id)) then return {} end
local ahead = redis.call('ZLEXCOUNT', waiting, '[' .. string.sub(id, 1, 16), '(' .. id)
local _, _, described = parse(id)
return {described, ahead}
