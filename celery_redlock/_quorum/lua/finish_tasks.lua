-- Show the bodies of some tasks as ended. Their keys are not known, so it reads every record.
--
-- KEYS[2]  names this set of tasks. Every worker asks at once, and one reading serves them all
-- ARGV     the ids of the tasks, as JSON strings: a task's owner ends with its id
-- Returns  1
if not redis.pcall('SET', KEYS[2], '', 'NX', 'PX', 1000) then return 1 end
clock()
local wanted, cursor = {}, 0
for _, id in ipairs(ARGV) do wanted[id] = true end
repeat
  local page = redis.call('HSCAN', state, cursor, 'COUNT', 1000)
  local fields = page[2]
  for i = 1, #fields, 2 do
    if string.find(fields[i + 1], '"]\n', 1, true) then
      for _, row in ipairs(parse(fields[i + 1])) do
        if wanted[string.match(row.owner, '^.*, (".*")%]$')] then finish(fields[i], row.owner) end
      end
    end
  end
  cursor = page[1]
until cursor == '0'
return 1
