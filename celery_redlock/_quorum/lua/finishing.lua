-- Shared by finish.lua and finish_tasks.lua.
local function finish(key, owner)
  local rows = load(key)
  local mine = find(rows, owner)
  if mine and mine.kind ~= 'x' then
    mine.kind = 'f'
    redis.call('HDEL', state, key)  -- lets the write through when out of memory
    save(key, rows)
  end
end

