/* Streams a WAV file through a model that takes frames of samples, and prints a line a frame.

     cc -O2 -march=native wav.c model.c -lm -o wav && ./wav sample.wav

   The file needs the model's sample rate. Its channels are averaged. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { PIECE = 8, INTEGERS = 1, FLOATS = 3, EXTENSIBLE = 0xFFFE };

typedef struct {
  FILE *file;
  uint32_t kind, channels, bytes; /* of a sample */
  uint32_t left;                  /* bytes of sound */
} Sound;

static void fail(const char *path, const char *cause) {
  fprintf(stderr, "%s %s\n", path, cause);
  exit(1);
}

static uint32_t number(const unsigned char *bytes, uint32_t count) {
  uint32_t value = 0;
  while (count--) value = value << 8 | bytes[count];
  return value;
}

static Sound opened(const char *path) {
  Sound sound = {fopen(path, "rb"), 0, 0, 0, 0};
  unsigned char head[26];
  if (!sound.file) fail(path, "cannot be opened.");
  if (!fread(head, 12, 1, sound.file) || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4))
    fail(path, "is not a WAV file.");
  for (;;) {
    if (!fread(head, 8, 1, sound.file)) fail(path, "ends before its sound begins.");
    uint32_t size = sound.left = number(head + 4, 4), taken = 0;
    if (!memcmp(head, "data", 4)) break;
    if (!memcmp(head, "fmt ", 4) && size >= 16) {
      memset(head, 0, sizeof head);
      taken = (uint32_t)fread(head, 1, size < sizeof head ? size : sizeof head, sound.file);
      sound.kind = number(head + (number(head, 2) == EXTENSIBLE ? 24 : 0), 2);
      sound.channels = number(head + 2, 2), sound.bytes = number(head + 14, 2) / 8;
      fprintf(stderr, "%s has %lu samples a second.\n", path, (unsigned long)number(head + 4, 4));
    }
    fseek(sound.file, (long)(size - taken) + size % 2, SEEK_CUR);
  }
  int is_known = sound.kind == INTEGERS ? sound.bytes >= 2 && sound.bytes <= 4
                                        : sound.kind == FLOATS && sound.bytes == 4;
  if (!is_known || !sound.channels)
    fail(path, "has another coding. Save it as PCM of 16, 24 or 32 bits, or as 32-bit floats.");
  return sound;
}

/* Gives 0 at the end. */
static int read_sample(Sound *sound, float *mean) {
  float sum = 0;
  for (uint32_t channel = 0; channel < sound->channels; channel++) {
    unsigned char bytes[4];
    if (sound->left < sound->bytes || !fread(bytes, sound->bytes, 1, sound->file)) return 0;
    sound->left -= sound->bytes;
    union { uint32_t bits; int32_t whole; float real; } sample;
    sample.bits = number(bytes, sound->bytes) << (32 - 8 * sound->bytes);
    sum += sound->kind == FLOATS ? sample.real : (float)sample.whole / 2147483648.0f;
  }
  *mean = sum / (float)sound->channels;
  return 1;
}

static void print(const float *values, int frames) {
  for (int n = 0; n < frames * MODEL_OUTPUT1_SIZE; n++)
    printf("%.7g%c", values[n], (n + 1) % MODEL_OUTPUT1_SIZE ? ' ' : '\n');
}

int main(int count, char **words) {
  static model_state state;
  static float input[PIECE * MODEL_INPUT1_SIZE];
  static float output[(PIECE + MODEL_LOOK_AHEAD) * MODEL_OUTPUT1_SIZE];
  if (count != 2) fail(words[0], "takes the name of one WAV file.");
  Sound sound = opened(words[1]);

  model_reset(&state);
  for (int samples = PIECE * MODEL_INPUT1_SIZE; samples == PIECE * MODEL_INPUT1_SIZE;) {
    memset(input, 0, sizeof input); /* silence fills the last frame */
    for (samples = 0; samples < PIECE * MODEL_INPUT1_SIZE; samples++)
      if (!read_sample(&sound, input + samples)) break;
    int frames = (samples + MODEL_INPUT1_SIZE - 1) / MODEL_INPUT1_SIZE;
    print(output, model_run(&state, input, frames, output));
  }
  print(output, model_flush(&state, output));
  return fclose(sound.file);
}
