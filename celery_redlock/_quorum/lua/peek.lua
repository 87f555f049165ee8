-- Read claims. It writes nothing.
--
-- KEYS     claims
-- Returns  {{index of the key, its value, ms to live}...} for each that exists
local found = {}
for i, key in ipairs(KEYS) do
  local value = redis.call('GET', key)
  if value then found[#found + 1] = {i - 1, value, redis.call('PTTL', key)} end
end
return found
