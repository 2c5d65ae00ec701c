/* The command line. */
#ifndef TRAIN_OPTIONS_H_
#define TRAIN_OPTIONS_H_

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char USAGE[] =
    "Usage: train [OPTIONS] [TEXT_FILE]\n"
    "Trains a character-level model on TEXT_FILE (default: a built-in text).\n"
    "  --epochs N          passes over the text (default 20)\n"
    "  --batch N           examples per step, over all ranks together (default 256)\n"
    "  --learning-rate X   (default 0.5)\n"
    "  --seed N            for the first weights and the choice of examples (default 1)\n"
    "  --save FILE         write the final weights as a NumPy array\n";

typedef struct {
    int epochs, batch, seed;
    double learning_rate;
} Settings;

typedef struct {
    Settings settings;
    const char *text_path, *save_path;
    bool help;
} Options;

__attribute__((format(printf, 1, 2))) static bool refuse(const char* format, ...) {
    va_list values;
    va_start(values, format);
    fputs("train: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    va_end(values);
    return false;
}

static bool parse_whole(const char* name, const char* text, int least, int most, int* value) {
    char* end;
    long number = strtol(text, &end, 10);
    if (end == text || *end != '\0' || number < least || number > most)
        return refuse("%s must be a whole number from %d to %d, not '%s'", name, least, most, text);
    *value = (int)number;
    return true;
}

static bool parse_option(const char* name, const char* text, Options* options) {
    Settings* settings = &options->settings;
    if (strcmp(name, "--epochs") == 0) return parse_whole(name, text, 1, 1000000, &settings->epochs);
    if (strcmp(name, "--batch") == 0) return parse_whole(name, text, 1, 65536, &settings->batch);
    if (strcmp(name, "--seed") == 0) return parse_whole(name, text, 0, 1000000000, &settings->seed);
    if (strcmp(name, "--learning-rate") == 0) {
        char* end;
        settings->learning_rate = strtod(text, &end);
        return (*end == '\0' && settings->learning_rate > 0 && settings->learning_rate <= 10) ||
               refuse("%s must be above 0 and at most 10, not '%s'", name, text);
    }
    if (strcmp(name, "--save") == 0) {
        options->save_path = text;
        return *text != '\0' || refuse("--save needs a file name");
    }
    return refuse("there is no option %s; --help lists them", name);
}

static bool parse_options(int argc, char** argv, Options* options) {
    const Options defaults = {{20, 256, 1, 0.5}, NULL, NULL, false};
    *options = defaults;
    for (int i = 1; i < argc; i++) {
        char* word = argv[i];
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            options->help = true;
        } else if (word[0] == '-') {
            char* equals = strchr(word, '=');
            if (equals != NULL) *equals = '\0';
            const char* value = equals != NULL ? equals + 1 : i + 1 < argc ? argv[++i] : "";
            if (!parse_option(word, value, options)) return false;
        } else if (options->text_path == NULL) {
            options->text_path = word;
        } else {
            return refuse("give one text file, not both %s and %s", options->text_path, word);
        }
    }
    return true;
}

#endif
