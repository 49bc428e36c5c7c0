package plugins

import (
	"maps"
	"slices"
	"time"
)

// Names are those of all the doubles.
var Names = slices.Sorted(maps.Keys(habitsOf))

// habits is how one plugin differs from the others.
type habits struct {
	list      func(s *storage, dir string, recursive bool) ([]string, error)
	listError listError
	lock      lockHabits

	hidesFailedReads   bool // Load reports any failure as an absent key
	hidesFailedDeletes bool // and so does Delete
	missesOnDelete     bool // deleting an absent key is an error
	refusesEmpty       bool // Store does not take an empty value
	losesEmpty         bool // an empty value reads as absent
	clustered          bool // it has masters, for MasterDown
	limitsWrites       bool // to one a second for each name
	hidesConfig        bool // as JSON the storage is {}
}

var habitsOf = map[string]habits{
	// pberkel/caddy-storage-redis
	"redis": {
		list: listRedis, hidesFailedReads: true, clustered: true,
		lock: lockHabits{key: "locks/%s", poll: time.Second, life: 5 * time.Second, renewed: true},
	},
	// yroc92/postgres-storage
	"postgres": {
		list: listPostgres,
		lock: lockHabits{life: time.Minute, failsAtOnce: true},
	},
	// pteich/caddy-tlsconsul
	"consul": {
		list: listConsul, missesOnDelete: true, hidesFailedDeletes: true,
		lock: lockHabits{
			key: "%s", keepsKey: true, poll: 20 * time.Millisecond, life: 15 * time.Second, renewed: true,
			patience: 10 * time.Second, pretends: true,
		},
	},
	// ss098/certmagic-s3, with a prefix
	"s3-ss098": {
		list: listSS098, listError: asBlankKey, hidesFailedReads: true,
		lock: lockHabits{absent: true},
	},
	// techknowlogick/certmagic-s3, with its default prefix
	"s3-techknowlogick": {
		list: listTechknowlogick, refusesEmpty: true,
		lock: lockHabits{key: "%s.lock", racy: true, poll: time.Second, life: 15 * time.Second, patience: 15 * time.Second, spins: true},
	},
	// sil-org/certmagic-storage-dynamodb
	"dynamodb": {
		list: listDynamoDB, listError: asExit, losesEmpty: true,
		lock: lockHabits{key: "LOCK-%s", poll: 5 * time.Second, life: 5 * time.Minute, renewed: true, waitsOutErrors: true},
	},
	// grafana/certmagic-gcs
	"gcs": {
		list: listGCS, missesOnDelete: true, limitsWrites: true, hidesConfig: true,
		lock: lockHabits{key: "%s.lock", racy: true, poll: time.Second, life: time.Minute},
	},
}
