package plugins

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
)

// storage is a double. It has no exported field, so it shows no config.
type storage struct {
	habits habits
	dir    Dir
	held   sync.Map // for each lock's name, the function that releases it
}

var errDown = errors.New("the backend does not answer")

// reach returns why a call about a key fails, if it does. fault is the one for its kind of call.
func (s *storage) reach(ctx context.Context, fault Fault, key string) error {
	if s.dir.has(Down) || s.dir.has(fault) || s.masterIsDown(key) {
		return errDown
	}
	return ctx.Err()
}

func (s *storage) reachToWrite(ctx context.Context, key string) error {
	if s.folderMasterIsDown(key) {
		return errDown
	}
	return s.reach(ctx, WritesFail, key)
}

func (s *storage) Load(ctx context.Context, key string) ([]byte, error) {
	if err := s.reach(ctx, ReadsFail, key); err != nil && s.habits.hidesFailedReads {
		return nil, fs.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	value, err := os.ReadFile(s.dir.file(key))
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && len(value) == 0 && s.habits.losesEmpty:
		return nil, fs.ErrNotExist
	case string(value) == lockValue && s.habits.lock.keepsKey:
		return nil, errors.New("the key is a lock's, and has no value that can be decoded")
	}
	return value, err
}

func (s *storage) Store(ctx context.Context, key string, value []byte) error {
	if err := s.reachToWrite(ctx, key); err != nil {
		return err
	}
	if len(value) == 0 && s.habits.refusesEmpty {
		return errors.New("a value must not be empty")
	}
	if s.habits.limitsWrites && time.Since(written(s.dir.file(key))) < time.Second {
		if s.dir.add(FastWrites, 1); s.dir.has(LimitWrites) {
			return errors.New("429: this name was written less than a second ago")
		}
	}
	return s.dir.write(s.dir.file(key), value)
}

func (s *storage) Delete(ctx context.Context, key string) error {
	if err := s.reachToWrite(ctx, key); err != nil && s.habits.hidesFailedDeletes {
		return fs.ErrNotExist
	} else if err != nil {
		return err
	}
	if s.habits.lock.keepsKey { // a lock goes with its key
		_ = os.Remove(s.lockFile(key))
	}
	err := os.Remove(s.dir.file(key))
	if errors.Is(err, fs.ErrNotExist) && !s.habits.missesOnDelete {
		return nil
	}
	return err
}

func (s *storage) Exists(ctx context.Context, key string) bool {
	info, err := os.Stat(s.dir.file(key))
	return s.reach(ctx, ReadsFail, key) == nil && err == nil && !info.IsDir()
}

// Stat fails where Load does, as in most of the plugins.
func (s *storage) Stat(ctx context.Context, key string) (certmagic.KeyInfo, error) {
	value, err := s.Load(ctx, key)
	return certmagic.KeyInfo{Key: key, Modified: written(s.dir.file(key)), Size: int64(len(value)), IsTerminal: true}, err
}
