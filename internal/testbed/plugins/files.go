package plugins

import (
	"cmp"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

func (d Dir) file(key string) string { return filepath.Join(string(d), filepath.FromSlash(key)) }

// write replaces a file in one step.
func (d Dir) write(file string, value []byte) error {
	if err := cmp.Or(os.MkdirAll(d.control(""), 0o700), os.MkdirAll(filepath.Dir(file), 0o700)); err != nil {
		return err
	}
	temp, err := os.CreateTemp(d.control(""), "write-")
	if err != nil {
		return err
	}
	_, err = temp.Write(value)
	// The file system's own clock is too coarse to order writes by.
	if err = cmp.Or(err, temp.Close(), touch(temp.Name())); err != nil {
		return err
	}
	return os.Rename(temp.Name(), file)
}

func touch(file string) error { return os.Chtimes(file, time.Time{}, time.Now()) }

// written is zero for a file that is absent.
func written(file string) time.Time {
	info, err := os.Stat(file)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// Keys returns the sorted keys that start with a prefix, whatever faults are on.
// A folder is no key.
func (d Dir) Keys(prefix string) (keys []string) {
	_ = fs.WalkDir(os.DirFS(string(d)), path.Dir(prefix), func(key string, entry fs.DirEntry, err error) error {
		switch matches := strings.HasPrefix(key, prefix); {
		case err != nil || key == path.Dir(prefix): // files come and go
		case entry.IsDir() && (!matches || key == controlFolder):
			return fs.SkipDir
		case !entry.IsDir() && matches:
			keys = append(keys, key)
		}
		return nil
	})
	slices.Sort(keys)
	return keys
}
