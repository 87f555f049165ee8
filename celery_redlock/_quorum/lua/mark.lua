-- Read a mark, or move it forward. A mark is "<stamp> <note>", and its stamp never falls.
--
-- KEYS[2]  the mark
-- KEYS[3]  optional: a lock key to look at too
-- ARGV     none to read; else the stamp or 'now', the note, ms to live
-- Returns  {the mark or '', a stamp later than both it and the node's time in µs,
--           1 if KEYS[3] has a holder, ms since the node may have lost its data}
local time = clock()
local mark = redis.call('GET', KEYS[2]) or ''
local last = tonumber(string.match(mark, '^%d+') or 0)
local fresh = math.max(last + 1, time[1] * 1000000 + time[2])
if ARGV[1] then
  local stamp = ARGV[1] == 'now' and fresh or tonumber(ARGV[1])
  if stamp >= last then
    redis.call('SET', KEYS[2], string.format('%.0f ', stamp) .. ARGV[2], 'PX', ARGV[3])
  end
end
local held = 0
for _, row in ipairs(KEYS[3] and load(KEYS[3]) or {}) do
  if row.kind ~= 'w' and row.kind ~= 't' then held = 1 end
end
local born = birth()
return {mark, fresh, held, born > 0 and now - born or 0}
