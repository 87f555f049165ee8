-- Let one worker at a time search a side queue at length, since a search hides what it has passed.
--
-- ARGV     the side queue; the searcher's name; ms for which it goes on, or 0 as it ends; then
--          '' for a search of one message, or for a repair the ms for which no other may follow it
-- Returns  1 if it may search, else 0
local side, name, ms, rest = ARGV[1], ARGV[2], ARGV[3] + 0, tonumber(ARGV[4])
local searcher = searcher_of(side)
if searcher and searcher ~= name then return 0 end
if rest and not searcher and (redis.call('HGET', searches, 'repaired ' .. side) or 0) + 0 > now then
  return 0
end
redis.call('HDEL', searches, side)  -- also lets the writes through when out of memory
if ms > 0 then redis.call('HSET', searches, side, (now + ms) .. ' ' .. name) end
if rest and rest > 0 then redis.call('HSET', searches, 'repaired ' .. side, now + rest) end
local lasts = math.max(ms, rest or 0)
if redis.call('PTTL', searches) < lasts then redis.call('PEXPIRE', searches, lasts) end
return 1
