-- Move each periodic entry's last run forward, and end the caller's reservation of it.
--
-- KEYS     the entries, as in reserve_entries.lua
-- ARGV     the owner or '', ms for an entry to live, then each entry's last run in µs, or 0
-- Returns  1
local owner, lasts = ARGV[1], ARGV[2]
for i, key in ipairs(KEYS) do
  local last, deadline, reserver =
      string.match(redis.call('GET', key) or '0 0 ', '^(%d+) (%d+) (.*)$')
  if tonumber(ARGV[i + 2]) > tonumber(last) then last = ARGV[i + 2] end
  if reserver == owner then deadline, reserver = '0', '' end
  redis.call('SET', key, last .. ' ' .. deadline .. ' ' .. reserver, 'PX', lasts)
end
return 1
