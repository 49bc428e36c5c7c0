package plugins

import "path"

// The redis double is a cluster of three masters. While all are up, it is just
// like a single server.

// MasterOf returns the master that has a key, under the plugin's default prefix.
// The slots are divided as `redis-cli --cluster create` divides them.
func MasterOf(key string) int {
	switch slot := crc16(path.Join("caddy", key)) % 16384; {
	case slot <= 5460:
		return 0
	case slot <= 10922:
		return 1
	}
	return 2
}

// crc16 is the XMODEM variant, which Redis uses.
func crc16(text string) (crc uint16) {
	for _, b := range []byte(text) {
		crc ^= uint16(b) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
	}
	return crc
}

func (s *storage) masterIsDown(key string) bool {
	return s.habits.clustered && s.dir.has(MasterDown(MasterOf(key)))
}

// folderMasterIsDown is for a write. The plugin keeps each folder as a key of its
// own, so a write also needs the key's folder, and the parent of each new folder.
func (s *storage) folderMasterIsDown(key string) bool {
	for folder := path.Dir(key); s.habits.clustered; folder = path.Dir(folder) {
		if s.masterIsDown(folder) {
			return true
		}
		if folder == "." || !written(s.dir.file(folder)).IsZero() {
			break
		}
	}
	return false
}
