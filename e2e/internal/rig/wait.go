package rig

import "time"

// Eventually waits for a condition, which says what is still wrong.
func Eventually(t T, condition func() error) {
	t.Helper()
	Check(t, poll(200*time.Millisecond, condition))
}

func poll(interval time.Duration, condition func() error) error {
	err := condition()
	for deadline := time.Now().Add(patience); err != nil && time.Now().Before(deadline); err = condition() {
		time.Sleep(interval)
	}
	return err
}

// Await waits until done is closed.
func Await(t T, what string, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(patience):
		t.Fatalf("waited %s for %s", patience, what)
	}
}
