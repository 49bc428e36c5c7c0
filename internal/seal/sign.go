package seal

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base32"
	"encoding/base64"
	"slices"
	"strings"
)

// Sign appends a dot and a tag to text. The tag binds text to secret and label.
func Sign(secret, label, text string) string {
	return text + "." + base64.RawURLEncoding.EncodeToString(mac(secret, label, text)[:18])
}

func mac(secret, label, text string) []byte {
	h := hmac.New(sha256.New, []byte(secret))
	h.Write([]byte(Digest(label) + text))
	return h.Sum(nil)
}

// Verify returns the text that Sign was given, if the tag fits.
func Verify(secret, label, signed string) (string, bool) {
	text := signed[:max(strings.LastIndexByte(signed, '.'), 0)]
	return text, hmac.Equal([]byte(Sign(secret, label, text)), []byte(signed))
}

// Digest stands for text where the text itself must not be kept.
func Digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(sum[:])
}

const tagLength = 13

// Tag appends a few letters and digits to text, by which Tagged knows that it
// came from a holder of the ring. They are too few to rest access on.
func (r *Ring) Tag(label, text string) string { return tagWith(r.keys.Load().tagKeys[0], label, text) }

// Tagged reports whether Tag made the text, under any of the ring's keys.
func (r *Ring) Tagged(label, tagged string) bool {
	text := tagged[:max(len(tagged)-tagLength, 0)]
	return slices.ContainsFunc(r.keys.Load().tagKeys, func(key string) bool {
		return hmac.Equal([]byte(tagWith(key, label, text)), []byte(tagged))
	})
}

func tagWith(key, label, text string) string {
	return text + base32.StdEncoding.EncodeToString(mac(key, label, text))[:tagLength]
}
