package session

// Verify returns why a callback does not belong to the pending login, which is
// nil if there is none. It may run several times.
type Verify func(pending *Login) error

// take is the edit that removes the pending login, if verify accepts it.
// errorCode is what the provider said instead of giving a code, if anything.
func take(verify Verify, errorCode string, taken **Login) func(*Session) error {
	return func(ses *Session) error {
		if err := verify(ses.Pending); err != nil {
			return err
		}
		ses.learnFrom(ses.Pending, errorCode)
		*taken, ses.Pending = ses.Pending, nil
		return nil
	}
}
